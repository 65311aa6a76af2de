"""The RPCs of AdminService: adapters, pauses, new weights and sleep."""
