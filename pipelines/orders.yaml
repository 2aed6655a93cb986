contract: contracts/orders.odcs.yaml
schema: schemas/order.avsc
partitions: 4
eventTime: event_time
dedupe: {window: 24h}
geohash: {lat: lat, lon: lon, precision: 7}
