"""The three APIs that the gateway speaks. The other two restate a request as a chat completion's."""
