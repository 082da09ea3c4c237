main: load                  # the package that `packtrain run` starts
parameters:
  inbox: data               # override it with -p inbox=...
connections:
  dw: sqlite:///warehouse.db
