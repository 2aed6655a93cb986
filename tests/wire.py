"""A produce request built by hand, for a record that the Python client cannot write."""

import socket
import struct


def produce(bootstrap, topic, value, header_name):
    """Sends one record to partition 0, with one header whose name is any bytes."""
    record = b"\0\0\0" + _varint(-1) + _sized(value) + _varint(1) + _sized(header_name) + _sized(b"x")
    checked = struct.pack(">hiqqqhii", 0, 0, 1, 1, -1, -1, -1, 1) + _sized(record)
    batch = struct.pack(">qiibI", 0, len(checked) + 9, -1, 2, _crc32c(checked)) + checked
    request = struct.pack(">hhihhhiih", 0, 3, 1, 0, -1, -1, 10_000, 1, len(topic)) + topic.encode()
    request += struct.pack(">iii", 1, 0, len(batch)) + batch
    host, port = bootstrap.split(":")
    with socket.create_connection((host, int(port)), 10) as connection:
        connection.sendall(struct.pack(">i", len(request)) + request)
        reply = connection.makefile("rb").read(24 + len(topic))
    assert reply[-2:] == b"\0\0", "the broker refused the record"


def _sized(data):
    return _varint(len(data)) + data


def _varint(number):
    assert -64 <= number < 64
    return bytes([(number << 1) ^ (number >> 63)])


def _crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    return crc ^ 0xFFFFFFFF
