apiVersion: v3.2.0
kind: DataContract
id: pings
version: 1.0.0
status: active
team: {name: dispatch}
schema:
  - name: Ping
    properties:
      - {name: id, logicalType: string, required: true}
