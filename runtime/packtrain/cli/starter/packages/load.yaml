variables:
  orders: 0

tasks:
  create:
    sql:
      connection: dw
      query: CREATE TABLE IF NOT EXISTS orders (id INT, product TEXT, total NUMERIC)

  copy:
    after: [create]
    delay_validation: true    # the table does not exist before the first run
    flow:
      source:
        read:
          file: {expr: '@inbox + "/orders.csv"'}
          columns: {id: int, qty: int, price: "decimal(10,2)"}
      priced:
        derive: {total: qty * price}
      save:
        write: {connection: dw, table: orders, columns: [id, product, total], mode: replace}

  count:
    after: [copy]
    sql: {connection: dw, query: SELECT count(*) AS n FROM orders, into: {orders: n}}

  report:
    after: [{task: count, when: "@orders > 0"}]
    package: {name: report, parameters: {file: out/sales.csv}}
