// With "serve <port>", an MCP server with one tool. With "call <url>", its client, which
// keeps five sessions idle and prints how many of 35 calls in a sixth succeed.
const { randomUUID } = require("node:crypto");
const http = require("node:http");
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StreamableHTTPClientTransport } = require("@modelcontextprotocol/sdk/client/streamableHttp.js");
const { McpServer } = require("@modelcontextprotocol/sdk/server/mcp.js");
const { StreamableHTTPServerTransport } = require("@modelcontextprotocol/sdk/server/streamableHttp.js");

function serve(port) {
  const sessions = new Map();
  http.createServer(async (request, response) => {
    let transport = sessions.get(request.headers["mcp-session-id"]);
    if (!transport) {
      transport = new StreamableHTTPServerTransport({
        sessionIdGenerator: randomUUID,
        onsessioninitialized: (id) => sessions.set(id, transport),
      });
      const server = new McpServer({ name: "server", version: "1" });
      server.registerTool("search", {}, () => ({ content: [{ type: "text", text: "found" }] }));
      await server.connect(transport);
    }
    await transport.handleRequest(request, response);
  }).listen(port, "127.0.0.1");
}

async function call(url) {
  let client;
  for (let session = 0; session < 6; session++) {
    client = new Client({ name: "client", version: "1" });
    await client.connect(new StreamableHTTPClientTransport(new URL(url)));
    await client.listTools();
  }
  let succeeded = 0;
  for (let i = 0; i < 35; i++) {
    await client.callTool({ name: "search" }).then(() => succeeded++, () => {});
  }
  process.stdout.write(String(succeeded), () => process.exit());
}

({ serve, call })[process.argv[2]](process.argv[3]);
