"""All that crosses a process boundary: config, messages and transports."""
