"""What the Responses and Messages APIs share in translating to and from protos."""
