"""Container statuses, as a kubelet writes them."""


def container(name="base", **state):
    return {"name": name, "image": "image", "imageID": "", "ready": False, "restartCount": 0, "state": state}


def exited(code, reason=None, name="base"):
    return container(name, terminated={"exitCode": code, "reason": reason or ("Error" if code else "Completed")})


RUNNING = {"phase": "Running", "containerStatuses": [container(running={})]}
SUCCEEDED = {"phase": "Succeeded", "containerStatuses": [exited(0)]}


def failed(code=1, reason=None):
    return {"phase": "Failed", "containerStatuses": [exited(code, reason)]}


def rejected(reason):
    return {"phase": "Failed", "reason": reason, "message": "Pod was rejected: no room"}


def waiting(reason, message=""):
    return {"phase": "Pending", "containerStatuses": [container(waiting={"reason": reason, "message": message})]}
