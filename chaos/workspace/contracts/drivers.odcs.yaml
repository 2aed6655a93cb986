apiVersion: v3.2.0
kind: DataContract
id: drivers
version: 1.0.0
status: active
team: {name: chaos}
schema:
  - name: Driver
    properties:
      - {name: id, logicalType: integer, required: true, primaryKey: true}
      - {name: speed, logicalType: integer, logicalTypeOptions: {minimum: 0}}
