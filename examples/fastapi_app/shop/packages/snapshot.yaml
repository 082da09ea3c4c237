description: Records the number of orders at each scheduled time.
tasks:
  schema: {sql: {connection: dw, file: schema.sql}}
  count:
    after: schema
    delay_validation: true
    sql:
      connection: dw
      query: INSERT INTO snapshots SELECT ?, count(*) FROM orders
      parameters: [{expr: "@[System::ScheduledTime]"}]
