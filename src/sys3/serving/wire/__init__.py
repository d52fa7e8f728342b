"""The formats of the routes: what a request may hold, and the shape of its reply."""
