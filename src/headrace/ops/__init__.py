"""What operators do, one package or module a job. The command line and the console both call these."""
