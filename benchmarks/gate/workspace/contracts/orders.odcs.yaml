apiVersion: v3.2.0
kind: DataContract
id: orders
version: 1.0.0
status: active
schema:
  - name: Order
    physicalType: topic
    properties:
      - {name: event_id, logicalType: string, primaryKey: true}
      - {name: order_id, logicalType: string, partitioned: true}
      - {name: customer_id, logicalType: string, required: true}
      - name: customer_email
        logicalType: string
        logicalTypeOptions: {pattern: "^[^@ ]+@[^@ ]+$"}
      - {name: status, logicalType: string}
      - name: total_amount
        logicalType: integer
        logicalTypeOptions: {minimum: 0}
      - name: currency
        logicalType: string
        enum: [{value: EUR}, {value: GBP}, {value: USD}]
    quality:
      - id: paid_something
        type: custom
        engine: headrace
        severity: error
        implementation:
          check: status <> 'PAID' OR total_amount <> 0
