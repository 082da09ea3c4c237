name: shop
connections:
  dw: sqlite:///shop.db
jobs:
  ingest:
    package: ingest
    triggers: [{file: "inbox/*.csv", stable_for: 1s}]
  snapshot:
    package: snapshot
    schedules: [{every: 1m, catch_up: all}]
