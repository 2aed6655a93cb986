"""Row-wise SQL over a batch's columns: exact, and safe for every value."""
