# `headrace check` judges each case by orders.odcs.yaml. A record is the defaults, with its own fields over them.
defaults:
  event_id: e-1
  order_id: B-1
  customer_id: C-1
  status: CREATED
  total_amount: 4250
  currency: EUR
  event_time: 2026-01-15T09:30:00Z
cases:
  - name: an order is paid
    after: [{status: CREATED}]
    record: {event_id: e-2, status: PAID}
    expect: accepted
  - name: an order is shipped before it is paid
    after: [{status: CREATED}]
    record: {event_id: e-2, status: SHIPPED}
    expect: quarantined
    rules: [order_life]
  - name: a negative amount
    record: {total_amount: -990}
    expect: quarantined
    rules: [minimum]
  - name: an order with no customer
    record: {customer_id: null}
    expect: quarantined
    rules: [required]
