"""A Faust agent on a validated stream. In the workspace: python largest.py worker"""

import os
from pathlib import Path

from headrace.client.agents import faust_app, validated_topic
from headrace.config.settings import load_environment

env = load_environment(Path(), os.environ.get("HEADRACE_ENV", "local"))
app = faust_app(f"{env.prefix}largest-orders", env, datadir=".headrace/largest-orders")
orders = validated_topic(app, "orders", env)
largest = {}


@app.agent(orders)
async def keep_largest(stream):
    async for order in stream:
        # An order may come twice, and a maximum is the same either way.
        currency = order["currency"]
        largest[currency] = max(largest.get(currency, 0), order["total_amount"])
        print(f"largest {currency} {largest[currency]}")  # Faust sends this to its log.


if __name__ == "__main__":
    app.main()
