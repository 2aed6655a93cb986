"""What every package may use: errors, time, the retry policy, stored-format versions, jobs and logs."""
