"""Works out why tasks are not running, from the database and the cluster, for `status`, `why` and `doctor`."""
