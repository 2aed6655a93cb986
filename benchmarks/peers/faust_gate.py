"""The gate's job in Faust, on uvloop. Runs in an environment of its own, from faust.txt.

Arguments: bootstrap servers, registry, app id, partitions, then the input, validated and quarantine topics.

Where there is a choice, it takes the faster way: raw bytes in and out, no sensors, no wait for a send, and a
Bloom filter on its table. Its ids never expire, and it does not compare a repeat with the first record.
"""

import asyncio
import gc
import sys

import faust
import uvloop
from order_rules import broken_rules, cell, decoder, reasons

RAW = {"key_serializer": "raw", "value_serializer": "raw"}


def application(bootstrap: str, name: str, partitions: int) -> faust.App:
    return faust.App(
        name,
        broker=f"kafka://{bootstrap}",
        processing_guarantee="exactly_once",
        store="rocksdb://",
        datadir="state",
        web_enabled=False,
        topic_partitions=partitions,
        topic_disable_leader=True,
        broker_commit_interval=1.0,
        broker_max_poll_records=5_000,
        stream_buffer_maxsize=16_384,
        stream_recovery_delay=0,
        producer_linger=0.1,
        producer_max_batch_size=512 * 1024,
        producer_compression_type="lz4",
        **RAW,
    )


def main(bootstrap: str, registry: str, name: str, partitions: str, *topics: str) -> None:
    asyncio.set_event_loop(loop := uvloop.new_event_loop())
    app, decode = application(bootstrap, name, int(partitions)), decoder(registry)
    source, validated, quarantine = (app.topic(topic, **RAW) for topic in topics)
    options = {"driver": "rocksdict", "bloom_filter_size": 10}
    ids = app.Table("ids", key_type=bytes, value_type=bytes, options=options)

    @app.agent(source)
    async def gate(stream: faust.Stream) -> None:
        app.sensors.remove(app.monitor)  # It times every event.
        async for event in stream.events():
            order, key, partition = decode(event.value), event.key, event.message.partition
            if broken := broken_rules(order):
                await quarantine.send(
                    key=key, value=event.value, partition=partition, headers=reasons(broken)
                )
            elif (event_id := order["event_id"].encode()) not in ids:
                ids[event_id] = b"1"
                await validated.send(key=key, value=event.value, partition=partition, headers=cell(order))

    gc.freeze()
    gc.set_threshold(500_000)  # As Headrace's worker does.
    faust.Worker(app, loop=loop, loglevel="warning", quiet=True).execute_from_commandline()


if __name__ == "__main__":
    main(*sys.argv[1:])
