contract: contracts/orders.odcs.yaml
schema: schemas/order.avsc
partitions: 4
eventTime: event_time
geohash: {lat: lat, lon: lon}
rateLimits:
  - {per: customer, limit: 25, window: 5s}
