contract: contracts/pings.odcs.yaml
schema: schemas/ping.avsc
eventTime: time
geohash: {lat: lat, lon: lon}
