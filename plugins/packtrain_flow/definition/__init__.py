"""The definition of a flow: its steps, and the graph that connects them."""
