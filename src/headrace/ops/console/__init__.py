"""The web console. `static/` is its page, which calls the JSON API in `api` through the routes in `app`.

`access` has its address and tokens. `charts`, `contract` and `plans` hold the larger answers of the API.
"""
