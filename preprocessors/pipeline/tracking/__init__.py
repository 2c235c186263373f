"""Keep track of each row's draws: for its targets, for hooks, for replay and for the inverse."""
