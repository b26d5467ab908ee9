"""HTTP routes. Those under /api are public; those under /app are private to the web app and may change."""
