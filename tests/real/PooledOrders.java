import com.zaxxer.hikari.HikariDataSource;
import java.sql.SQLException;

/** Inserts the orders 1 to 12 through HikariCP, each in a transaction, and prints `ok` or the SQLSTATE for each. */
public class PooledOrders {
    public static void main(String[] arguments) {
        try (var pool = new HikariDataSource()) {
            pool.setJdbcUrl(arguments[0]);
            pool.setMaximumPoolSize(1);
            pool.setAutoCommit(false);
            for (int id = 1; id <= 12; id++) {
                try (var connection = pool.getConnection();
                        var insert = connection.prepareStatement("INSERT INTO orders VALUES (?)")) {
                    insert.setInt(1, id);
                    insert.execute();
                    connection.commit();
                    System.out.println("ok");
                } catch (SQLException error) {
                    System.out.println(error.getSQLState());
                }
            }
        }
    }
}
