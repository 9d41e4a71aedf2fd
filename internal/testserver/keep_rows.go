package testserver

// KeepRows is SQL for a PostgreSQL superuser. In every table that the database gets
// afterwards, rows expire 200 years late. The store's sweeps then delete nothing under a
// test whose clock steps back, or that shares a table with another test's clock.
const KeepRows = `
CREATE FUNCTION keep_row() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
	NEW.expires := NEW.expires + 200::bigint * 365 * 24 * 3600 * 1000;
	RETURN NEW;
END $$;
CREATE FUNCTION keep_rows() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
	EXECUTE (SELECT format('CREATE TRIGGER keep_row BEFORE UPDATE ON %s FOR EACH ROW EXECUTE FUNCTION keep_row()', object_identity)
		FROM pg_event_trigger_ddl_commands() WHERE object_type = 'table');
END $$;
CREATE EVENT TRIGGER keep_rows ON ddl_command_end WHEN TAG IN ('CREATE TABLE') EXECUTE FUNCTION keep_rows()`
