// Runs each further argument as a prepared statement, and prints its rows or its error's number.
import mysql from "mysql2/promise";

const [port, ...statements] = process.argv.slice(2);
const connection = await mysql.createConnection({
  host: "127.0.0.1",
  port: Number(port),
  user: "test",
  password: "secret",
  database: "shop",
});
for (const statement of statements) {
  const outcome = await connection.execute(statement).then(
    ([rows]) => (Array.isArray(rows) ? rows : "ok"),
    (error) => error.errno ?? error.code,
  );
  console.log(JSON.stringify(outcome));
}
connection.destroy();
