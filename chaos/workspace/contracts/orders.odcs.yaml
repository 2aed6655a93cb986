apiVersion: v3.2.0
kind: DataContract
id: orders
version: 1.0.0
status: active
team: {name: chaos}
schema:
  - name: Order
    properties:
      - {name: event, logicalType: integer, required: true, primaryKey: true}
      - {name: order_id, logicalType: integer, required: true, partitioned: true}
      - {name: amount, logicalType: integer, logicalTypeOptions: {minimum: 0}}
      - {name: weight, logicalType: integer, logicalTypeOptions: {maximum: 100}}
      - {name: currency, logicalType: string, enum: [{value: EUR}, {value: USD}]}
      - name: status
        logicalType: string
        quality:
          - id: order_life
            type: custom
            engine: headrace
            implementation:
              transitions:
                first: [CREATED]
                moves:
                  CREATED: [PAID, CANCELLED]
                  PAID: [SHIPPED, CANCELLED]
