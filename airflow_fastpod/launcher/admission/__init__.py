"""The equivalence cache: it holds back pods that would be refused like one that just was."""
