"""What stays on the device from step to step: a row for each request, and the KV pages."""
