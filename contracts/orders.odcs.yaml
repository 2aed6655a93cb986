apiVersion: v3.2.0
kind: DataContract
id: orders
version: 1.0.0
status: active
description:
  purpose: One event for each step in the life of an order.
team:
  name: checkout
  members:
    - {username: checkout@example.com, role: owner}
schema:
  - name: Order
    physicalType: topic
    properties:
      - name: event_id
        description: The same whenever this event is sent again.
        logicalType: string
        required: true
        primaryKey: true
      - name: order_id
        description: The events of one order stay in order.
        logicalType: string
        required: true
        partitioned: true
      - {name: customer_id, logicalType: string, required: true}
      - name: customer_email
        logicalType: string
        logicalTypeOptions: {format: email}
        tags: [pii]
      - name: status
        logicalType: string
        required: true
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
                lifetime: 30d
      - name: total_amount
        description: In the currency's minor unit, such as cents, with tax.
        logicalType: integer
        logicalTypeOptions: {minimum: 0}
        required: true
        customProperties:
          - {property: semantics, value: {unit: minor, tax: included}}
      - name: currency
        logicalType: string
        enum: [{value: EUR}, {value: GBP}, {value: USD}]
        required: true
      - {name: lat, logicalType: number}
      - {name: lon, logicalType: number}
      - {name: event_time, logicalType: timestamp, required: true}
    quality:
      - id: plausible_amount
        type: custom
        engine: headrace
        severity: warning
        implementation:
          check: total_amount <= 1000000
slaProperties:
  - {property: freshness, value: 15, unit: m}
  - {property: completeness, value: 99.5, unit: percent}
  - {property: errorRate, value: 5, unit: percent}
customProperties:
  - property: consumers
    value:
      - {name: billing, reads: [order_id, status, total_amount, currency], toleratesUnknown: true}
      - {name: fulfilment, reads: [order_id, customer_id, status], toleratesUnknown: true}
