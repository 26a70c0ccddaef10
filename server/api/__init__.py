"""The HTTP layer. No other package uses its wire types, server-sent events or error bodies."""
