CREATE TABLE IF NOT EXISTS orders (id INTEGER, quantity INTEGER);
CREATE TABLE IF NOT EXISTS snapshots (scheduled_time TEXT, order_count INTEGER);
CREATE TABLE IF NOT EXISTS publications (month TEXT, order_count INTEGER);
