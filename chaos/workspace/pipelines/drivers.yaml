contract: contracts/drivers.odcs.yaml
schema: schemas/driver.avsc
partitions: 2
eventTime: event_time
geohash: {lat: lat, lon: lon}
