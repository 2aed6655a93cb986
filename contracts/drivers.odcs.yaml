apiVersion: v3.2.0
kind: DataContract
id: drivers
version: 1.0.0
status: active
description:
  purpose: Where each free driver is.
team:
  name: dispatch
  members:
    - {username: dispatch@example.com, role: owner}
schema:
  - name: DriverPosition
    physicalType: topic
    properties:
      - {name: driver_id, logicalType: string, required: true, primaryKey: true, partitioned: true}
      - {name: lat, logicalType: number, required: true}
      - {name: lon, logicalType: number, required: true}
      - {name: event_time, logicalType: timestamp, required: true, primaryKey: true}
