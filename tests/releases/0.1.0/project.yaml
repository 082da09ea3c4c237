name: kept
main: nightly
connections: {dw: "sqlite:///dw.db"}
jobs:
  nightly: {package: load, schedules: [{at: "02:30", timezone: UTC}]}
