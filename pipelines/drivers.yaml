contract: contracts/drivers.odcs.yaml
schema: schemas/driver.avsc
eventTime: event_time
geohash: {lat: lat, lon: lon}
