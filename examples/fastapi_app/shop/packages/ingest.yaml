description: Appends the orders of each file that arrives in the inbox.
tasks:
  schema: {sql: {connection: dw, file: schema.sql}}
  files:
    after: schema
    delay_validation: true
    foreach:
      items: {expr: "@[System::TriggerFiles]"}
      as: path
      tasks:
        copy:
          flow:
            source: {read: {file: {expr: "@path"}, columns: {id: int, quantity: int}}}
            save: {write: {connection: dw, table: orders}}
