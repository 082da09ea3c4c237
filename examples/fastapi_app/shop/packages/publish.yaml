description: Publishes a month once somebody has approved it.
parameters:
  month: {type: string, required: true}
tasks:
  schema: {sql: {connection: dw, file: schema.sql}}
  sign_off: {after: schema, approval: {message: Publish the month?}, timeout: 3d}
  record:
    after: sign_off
    delay_validation: true
    sql:
      connection: dw
      query: INSERT INTO publications SELECT ?, count(*) FROM orders
      parameters: [{expr: "@month"}]
