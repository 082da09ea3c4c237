parameters:
  day: {type: date, required: true}
  key: {type: string, sensitive: true, required: true}
variables:
  rows: {type: object}
  total: {type: decimal}
checkpoint: {usage: if_exists, file: load.checkpoint}
tasks:
  prepare:
    sql:
      connection: dw
      query: CREATE TABLE seen (n INT); CREATE TABLE shut (n INT); INSERT INTO shut VALUES (2); SELECT 1 AS n UNION SELECT 2 UNION SELECT 3
      rows: rows
  each:
    after: [prepare]
    foreach:
      rows: rows
      as: [n]
      tasks:
        add: {set: {total: "@total + @n * 0.5"}}
        call: {after: [add], package: {name: locked, password: {expr: "@key"}}}
