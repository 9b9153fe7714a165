"""The engine core: it serves frontends over ZMQ, schedules steps and owns the KV pages."""
