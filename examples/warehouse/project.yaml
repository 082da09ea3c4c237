name: warehouse
main: load
parameters:
  inbox: data
connections:
  dw: sqlite:///warehouse.db
