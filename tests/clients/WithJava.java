import com.rabbitmq.client.*;
import java.io.IOException;
import java.util.*;
import java.util.concurrent.*;

/** RabbitMQ's Java client, making the calls that Spring AMQP makes. */
public class WithJava {
    record Received(Channel channel, long tag, String body, boolean redelivered) {
        void ack() throws IOException {
            channel.basicAck(tag, true);
        }
    }

    public static void main(String[] arguments) {
        ConnectionFactory factory = new ConnectionFactory();
        factory.setNetworkRecoveryInterval(200);
        try {
            factory.setUri(System.getenv("AMQP_URL"));
            try (Connection connection = factory.newConnection("rabbitConnectionFactory#0")) {
                aContainerChecksItsQueuesPassively(connection);
                aTransactedListenerAcksAndRepliesTogether(connection);
                twoListenersAtPrefetchOneShareByTheirSpeed(connection);
                listenersAndTheirTopologyRecoverAfterARestart(connection);
            }
        } catch (Throwable failure) {
            failure.printStackTrace();
            System.exit(1);
        }
    }

    static void aContainerChecksItsQueuesPassively(Connection connection) throws Exception {
        try {
            connection.createChannel().queueDeclarePassive("orders");
            throw new AssertionError("a missing queue was found");
        } catch (IOException error) {
            // Spring tells a missing queue from other failures by these three numbers.
            var close = (AMQP.Channel.Close) ((ShutdownSignalException) error.getCause()).getReason();
            same(List.of(404, 50, 10), List.of(close.getReplyCode(), close.getClassId(), close.getMethodId()));
        }
        Channel admin = connection.createChannel();
        admin.exchangeDeclare("shop", "topic", true, false, false, Map.of());
        admin.queueDeclare("orders", true, false, false, Map.of());
        admin.queueBind("orders", "shop", "order.*", Map.of());
        admin.exchangeDeclarePassive("shop");
        same(0, admin.queueDeclarePassive("orders").getMessageCount());
    }

    static void aTransactedListenerAcksAndRepliesTogether(Connection connection) throws Exception {
        Channel channel = connection.createChannel(), observer = connection.createChannel();
        observer.queueDeclare("receipts", true, false, false, null);
        channel.txSelect();
        send(channel, "shop", "order.new", "carrots");
        channel.txCommit();
        BlockingQueue<Received> orders = listen(channel, "orders", 250);

        // The listener throws: the container rolls back, rejects, and commits the reject.
        Received order = next(orders);
        send(channel, "", "receipts", "wrong");
        channel.txRollback();
        channel.basicNack(order.tag, true, true);
        channel.txCommit();

        order = next(orders);
        same("carrots true", order.body + " " + order.redelivered);
        send(channel, "", "receipts", "right");
        order.ack();
        same(0L, observer.messageCount("receipts"));
        channel.txCommit();
        channel.close();
        same(List.of(0L, 1L), List.of(observer.messageCount("orders"), observer.messageCount("receipts")));
        same("right", new String(observer.basicGet("receipts", true).getBody()));
    }

    static void twoListenersAtPrefetchOneShareByTheirSpeed(Connection connection) throws Exception {
        try (Channel one = connection.createChannel(); Channel other = connection.createChannel()) {
            BlockingQueue<Received> slow = listen(one, "orders", 1), quick = listen(other, "orders", 1);
            for (int number = 0; number < 20; number++) send(one, "shop", "order.new", "" + number);
            Received held = next(slow);
            Set<String> bodies = new HashSet<>(Set.of(held.body));
            for (int count = 0; count < 19; count++) {
                Received order = next(quick);
                bodies.add(order.body);
                order.ack();
            }
            held.ack();
            same(List.of(20, 0), List.of(bodies.size(), slow.size()));
        }
    }

    static void listenersAndTheirTopologyRecoverAfterARestart(Connection connection) throws Exception {
        Channel channel = connection.createChannel(), anonymous = connection.createChannel();
        channel.confirmSelect();
        send(channel, "shop", "order.new", "before");
        channel.waitForConfirmsOrDie();
        BlockingQueue<Received> orders = listen(channel, "orders", 1);
        same("before", next(orders).body);
        anonymous.queueDeclare("spring.gen-audit", false, true, true, Map.of("x-queue-master-locator", "client-local"));
        anonymous.queueBind("spring.gen-audit", "shop", "#");
        BlockingQueue<Received> audit = listen(anonymous, "spring.gen-audit", 1);

        BlockingQueue<Recoverable> recovered = new LinkedBlockingQueue<>();
        ((Recoverable) connection).addRecoveryListener(new RecoveryListener() {
            public void handleRecoveryStarted(Recoverable which) {}

            public void handleRecovery(Recoverable which) {
                recovered.add(which);
            }
        });
        System.out.println("restart the broker");
        next(recovered);

        Received again = next(orders);
        same("before true", again.body + " " + again.redelivered);
        again.ack();
        send(channel, "shop", "order.new", "after");
        channel.waitForConfirmsOrDie();
        same(List.of("after", "after"), List.of(next(orders).body, next(audit).body));
    }

    static BlockingQueue<Received> listen(Channel channel, String queue, int prefetch) throws IOException {
        BlockingQueue<Received> received = new LinkedBlockingQueue<>();
        channel.queueDeclarePassive(queue);
        channel.basicQos(prefetch, false);
        channel.basicConsume(queue, false, "", false, false, Map.of(), new DefaultConsumer(channel) {
            @Override
            public void handleDelivery(String tag, Envelope envelope, AMQP.BasicProperties properties, byte[] body) {
                received.add(new Received(channel, envelope.getDeliveryTag(), new String(body), envelope.isRedeliver()));
            }
        });
        return received;
    }

    static void send(Channel channel, String exchange, String key, String body) throws IOException {
        channel.basicPublish(exchange, key, false, MessageProperties.PERSISTENT_TEXT_PLAIN, body.getBytes());
    }

    static <T> T next(BlockingQueue<T> queue) throws InterruptedException {
        return Objects.requireNonNull(queue.poll(60, TimeUnit.SECONDS), "nothing came");
    }

    static void same(Object expected, Object found) {
        if (!expected.equals(found)) throw new AssertionError("expected " + expected + ", found " + found);
    }
}
