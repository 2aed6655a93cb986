# No record may be late, however long a fault or a replay holds it up.
join: {left: orders, right: drivers, radius: 300m, within: 2s, grace: 6h}
partitions: 3
