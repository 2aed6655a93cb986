# A list in Stripe's shape: newest first, paged by the last id, with times in seconds.
stream: stripe-events
url: https://api.stripe.com/v1/events
auth: {type: bearer, token: "${STRIPE_API_KEY}"}
items: data
paging: {style: last_id, param: starting_after, hasMore: has_more, size: 100}
incremental: {field: created, format: seconds, param: "created[gte]", order: newest_first, lookBack: 10m}
interval: 1m
key: id
fields: {id: id, type: type, created: created, object_id: data.object.id, amount: data.object.amount}
