"""Approximate reuse: takes cached KV from other positions ("moved" spans), and recomputes a part of it ("repair").

The rest of the engine knows `RepairPolicy`, which finds a prompt's spans, and the `RepairState` that it returns.
Prefix caching needs nothing in this package.
"""
