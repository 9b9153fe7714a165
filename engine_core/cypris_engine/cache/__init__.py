"""What the device keeps of requests: KV pages and images' features, who holds them, and how they are found again."""
