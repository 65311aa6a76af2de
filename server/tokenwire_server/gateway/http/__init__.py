"""HTTP itself: connections, bodies, responses and routes. It knows none of the APIs."""
