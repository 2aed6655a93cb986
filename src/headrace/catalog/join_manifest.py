#: Among the ledger's maxima: the grace, in milliseconds, under which no record would have been late.
NEEDED_GRACE = "needed_grace"
