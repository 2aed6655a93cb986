contract: contracts/orders.odcs.yaml
schema: schemas/order.avsc
partitions: 4
start: earliest
geohash: {lat: lat, lon: lon, precision: 7}
