description: Stages the files, then loads each dimension, the facts and the cube.

tasks:
  prepare:
    sql: {connection: dw, file: schema.sql}

  stage:
    after: [prepare]
    delay_validation: true      # on the first run, its tables do not exist until `prepare` has run
    sequence:
      tasks:
        customers:
          flow:
            source: {read: {file: {expr: '@inbox + "/customers.csv"'}}}
            save: {write: {connection: dw, table: stage_customer}}
        products:
          flow:
            source: {read: {file: {expr: '@inbox + "/products.csv"'}}}
            save: {write: {connection: dw, table: stage_product}}
        sales:
          foreach:
            files: {expr: '@inbox + "/sales/*.csv"'}
            as: path
            tasks:
              copy:
                flow:
                  source:
                    read:
                      file: {expr: "@path"}
                      columns: {id: int, day: date, qty: int, price: "decimal(10,2)"}
                  save: {write: {connection: dw, table: stage_sale}}

  customers: {after: [stage], package: dim_customer, classification: dimension}
  products: {after: [stage], package: dim_product, classification: dimension}
  dates: {after: [stage], package: dim_date, classification: dimension}

  publish:
    after: [customers, products, dates]
    transaction: required       # readers never see new facts beside an old cube
    sequence:
      tasks:
        facts: {package: {name: fact_sales, parameters: {rejects: out/unknown_customers.csv}}}
        cube: {after: [facts], package: sales_cube}

  report:
    after: [publish]
    python: reports:summarise
