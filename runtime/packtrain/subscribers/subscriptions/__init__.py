"""Subscriptions, which deliver the events of all runs from `Runtime.subscribe` until they close."""
